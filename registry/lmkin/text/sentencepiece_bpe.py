"""A sentencepiece model, BPE or unigram, as a `tokenizers` tokenizer with the same ids and the same decoded text."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmkin.bpe import merges_in_order
from lmkin.checkpoints.vocabulary import read_sentencepiece
from lmkin.errors import CheckpointError
from lmkin.text.nmt_normalizer import escaped, nmt_nfkc

SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2
_USER_DEFINED_SCORE = -0.1


def _unsupported_feature(model: Any) -> str | None:
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    features = {
        "a model other than BPE or unigram": trainer.model_type not in (_BPE, _UNIGRAM),
        "spaces as suffixes": trainer.treat_whitespace_as_suffix,
        "unescaped spaces": not normalizer.escape_whitespaces,
        "unused pieces": any(piece.type == _UNUSED for piece in model.pieces),
        f"the normaliser {normalizer.name!r}": normalizer.precompiled_charsmap and normalizer.name != "nmt_nfkc",
    }
    return next((name for name, used in features.items() if used), None)


def convert_sentencepiece(
    path: Path,
    *,
    extra_pieces: Sequence[str] = (),
    special: Collection[int | str] = (),
    last_pieces: Sequence[str] = (),
    keep_whole: bool = True,
    dummy_prefix: bool | None = None,
) -> Tokenizer:
    """`extra_pieces` take the ids after the model's own, and no text is encoded as them.

    The control pieces, and those that `special` names or numbers, become special tokens: they are recognised in text,
    and each stretch between them is encoded alone.

    The other three follow vendors whose own conversion departs from the file: `last_pieces` rename its last ones,
    without `keep_whole` user-defined pieces are merged like any other, and `dummy_prefix` overrides the file's setting.
    """
    model = read_sentencepiece(path)
    if feature := _unsupported_feature(model):
        raise CheckpointError(f"{path} uses {feature}, which lmkin cannot convert exactly")
    if dummy_prefix is not None:
        model.normalizer_spec.add_dummy_prefix = dummy_prefix
    for piece, text in zip(reversed(model.pieces), reversed(last_pieces), strict=False):
        if piece.type != _USER_DEFINED:
            raise CheckpointError(f"{path} does not end in the user-defined piece that stands for {text}")
        piece.piece = text
    pieces = [(piece.piece, piece.type, piece.score) for piece in model.pieces]
    texts = [text for text, _, _ in pieces] + list(extra_pieces)
    vocabulary = {text: index for index, text in enumerate(texts)}
    if len(vocabulary) != len(texts):
        raise CheckpointError(f"{path} already has one of the pieces {', '.join(extra_pieces)}")
    if any(isinstance(item, int) and not 0 <= item < len(texts) for item in special):
        raise CheckpointError(f"{path} has {len(texts)} pieces, too few for the special ids {list(special)}")
    if absent := [item for item in special if isinstance(item, str) and item not in vocabulary]:
        raise CheckpointError(f"{path} lacks the pieces {', '.join(absent)}, so it is another model's")
    specials = [text for text, kind, _ in pieces if kind in (_UNKNOWN, _CONTROL)]
    specials += [texts[item] if isinstance(item, int) else item for item in special]
    user_defined = {text for text, kind, _ in pieces if kind == _USER_DEFINED}.difference(specials)
    whole = sorted(user_defined, key=vocabulary.__getitem__) if keep_whole else []
    scores = {text: score for text, kind, score in pieces if kind == _NORMAL or (text in user_defined and not whole)}
    unknown = next((text for text, kind, _ in pieces if kind == _UNKNOWN), None)
    if unknown is None or not scores:
        raise CheckpointError(f"{path} is damaged: it lacks the unknown piece, or all ordinary ones")
    make = _bpe if model.trainer_spec.model_type == _BPE else _unigram
    tokenizer = make(vocabulary, scores, whole, unknown, model.trainer_spec.byte_fallback)
    tokenizer.normalizer = _normalizer(model.normalizer_spec, whole)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in specials])
    return tokenizer


def _bpe(
    vocabulary: dict[str, int], scores: dict[str, float], whole: Sequence[str], unknown: str, byte_fallback: bool
) -> Tokenizer:
    merges = merges_in_order({text: -score for text, score in scores.items()})
    bpe = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback)
    tokenizer = Tokenizer(bpe)
    if whole:
        tokenizer.pre_tokenizer = _keep_whole(whole, bpe, vocabulary.keys() - set(whole))
        tokenizer.model.ignore_merges = True
    return tokenizer


def _unigram(
    vocabulary: dict[str, int], scores: dict[str, float], whole: Sequence[str], unknown: str, byte_fallback: bool
) -> Tokenizer:
    """`tokenizers` would find any piece in text, so the spelling of a byte or a control piece is cut before its end."""
    scores = scores | dict.fromkeys(whole, _USER_DEFINED_SCORE)
    lowest = min(scores.values())
    scored = [(text, scores.get(text, lowest)) for text in vocabulary]
    tokenizer = Tokenizer(models.Unigram(scored, vocabulary[unknown], byte_fallback))
    others = vocabulary.keys() - scores.keys()
    starts = {last: [text[:-1] for text in others if text[-1:] == last] for last in {text[-1:] for text in others}}
    pattern = "|".join(rf"{_longest_of(texts)}\K{escaped(last)}" for last, texts in sorted(starts.items()))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "merged_with_next")
    return tokenizer


def _normalizer(spec: Any, whole: Sequence[str]) -> normalizers.Normalizer:
    """The dummy prefix is added here, and not by `Metaspace`, which leaves it out before a space."""
    steps: list[normalizers.Normalizer] = [normalizers.Prepend(SPACE)] if spec.add_dummy_prefix else []
    if spec.precompiled_charsmap:
        steps += nmt_nfkc(spec.precompiled_charsmap, whole)
    steps.append(normalizers.Replace(" ", SPACE))
    if spec.remove_extra_whitespaces:
        leading = "" if spec.add_dummy_prefix else rf"|\A{SPACE}+"
        steps.append(normalizers.Replace(Regex(rf"(?<={SPACE}){SPACE}+|{SPACE}+\z{leading}"), ""))
    return normalizers.Sequence(steps)


def _keep_whole(whole: Sequence[str], bpe: models.BPE, others: Iterable[str]) -> pre_tokenizers.PreTokenizer:
    """Cuts out the user-defined pieces, which `ignore_merges` then looks up whole.

    As added tokens they would each start a new stretch with its own dummy prefix. The lookup must find nothing that
    merging would miss, such as the text `<0x41>`, so those parts are first cut where merging would cut them.
    """
    cuts = {}
    for text in others:
        tokens = bpe.tokenize(text)
        if len(tokens) > 1:
            cuts[text] = len(tokens[0].value) if text.startswith(tokens[0].value) else 1
    steps = [pre_tokenizers.Split(Regex(_longest_of(whole)), "isolated")]
    while cuts:
        starts = "|".join(rf"{escaped(text[:cut])}(?={escaped(text[cut:])}\z)" for text, cut in sorted(cuts.items()))
        steps.append(pre_tokenizers.Split(Regex(rf"\A(?:{starts})"), "isolated"))
        cuts = {text[cut:]: cuts[text[cut:]] for text, cut in cuts.items() if text[cut:] in cuts}
    return pre_tokenizers.Sequence(steps)


def _longest_of(texts: Iterable[str]) -> str:
    """A regular expression in the shape of a trie, as a thousand plain alternatives would be tried one by one."""
    branches: dict[str, list[str]] = {}
    for text in sorted(texts):
        branches.setdefault(text[:1], []).append(text[1:])
    options = [escaped(first) + _longest_of(rests) for first, rests in branches.items() if first]
    return f"(?:{'|'.join(options)}){'?' if '' in branches else ''}" if options else ""
