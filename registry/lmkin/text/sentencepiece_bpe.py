"""A sentencepiece BPE model as a `tokenizers` tokenizer with the same ids and the same decoded text."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmkin.checkpoints.vocabulary import merges_in_order, read_sentencepiece
from lmkin.errors import CheckpointError
from lmkin.text.nmt_normalizer import escaped, nmt_nfkc

SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_BPE = 2


def _unsupported_feature(model: Any) -> str | None:
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    features = {
        "a model other than BPE": trainer.model_type != _BPE,
        "spaces as suffixes": trainer.treat_whitespace_as_suffix,
        "unescaped spaces": not normalizer.escape_whitespaces,
        "unused pieces": any(piece.type == _UNUSED for piece in model.pieces),
        f"the normaliser {normalizer.name!r}": normalizer.precompiled_charsmap and normalizer.name != "nmt_nfkc",
    }
    return next((name for name, used in features.items() if used), None)


def convert_sentencepiece(
    path: Path, *, extra_pieces: Sequence[str] = (), special: Collection[int | str] = ()
) -> Tokenizer:
    """`extra_pieces` take the ids after the model's own, and no text is encoded as them.

    The control pieces, and those that `special` names or numbers, become special tokens: they are recognised in text,
    and each stretch between them is encoded alone.
    """
    model = read_sentencepiece(path)
    if feature := _unsupported_feature(model):
        raise CheckpointError(f"{path} uses {feature}, which lmkin cannot convert exactly")
    pieces = [(piece.piece, piece.type, piece.score) for piece in model.pieces]
    texts = [text for text, _, _ in pieces] + list(extra_pieces)
    vocabulary = {text: index for index, text in enumerate(texts)}
    if len(vocabulary) != len(texts):
        raise CheckpointError(f"{path} already has one of the pieces {', '.join(extra_pieces)}")
    if any(isinstance(item, int) and not 0 <= item < len(texts) for item in special):
        raise CheckpointError(f"{path} has {len(texts)} pieces, too few for the special ids {list(special)}")
    specials = [text for text, kind, _ in pieces if kind in (_UNKNOWN, _CONTROL)]
    specials += [texts[item] if isinstance(item, int) else item for item in special]
    whole = [text for text, kind, _ in pieces if kind == _USER_DEFINED and text not in specials]

    bpe = models.BPE(
        vocabulary,
        merges_in_order({text: -score for text, kind, score in pieces if kind == _NORMAL}),
        unk_token=next(text for text, kind, _ in pieces if kind == _UNKNOWN),
        fuse_unk=True,
        byte_fallback=model.trainer_spec.byte_fallback,
    )
    tokenizer = Tokenizer(bpe)
    tokenizer.normalizer = _normalizer(model.normalizer_spec, whole)
    if whole:
        tokenizer.pre_tokenizer = _keep_whole(whole, bpe, vocabulary.keys() - set(whole))
        tokenizer.model.ignore_merges = True
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in specials])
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
