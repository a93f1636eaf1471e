"""Telling a text that the model's own template has formatted from one that only mentions its tokens."""

import re

from lmkin.text.formats import MARKER
from lmkin.text.samples import ANSWER, QUESTION, REPLY, USER, Samples, shared_start

_ROLE = re.compile(r"(?is).*?(?:system|developer|user)(?:[^<>\[\]\s]*[>\]]|\W)?")


class TurnOpenings:
    def __init__(self, samples: Samples) -> None:
        dialect, end = samples.dialect, samples.end
        system = {"role": "system", "content": QUESTION}
        firsts = [dialect.probe(*messages).partition(QUESTION)[0] for messages in ([USER], [system, USER])]
        start = str(dialect.special_tokens.get("bos_token") or "")
        self._start = start if start and firsts[0].startswith(start) else ""
        # Without a default system message, a conversation opens as any later question does.
        later = dialect.probe(USER, REPLY, USER).partition(ANSWER)[2].partition(QUESTION)[0]
        later = later if later.strip() == end else later.partition(end)[2] if end else later
        leads = (lead.lstrip().removeprefix(self._start).lstrip() for lead in (*firsts, later))
        # What follows the role may be a date or a default text.
        leads = (found[0] if (found := _ROLE.match(lead)) else lead.rstrip() for lead in leads)
        self._leads = tuple(lead for lead in leads if samples.controls.match(lead) or MARKER.match(lead))
        between = dialect.probe(USER, REPLY).partition(QUESTION)[2].partition(ANSWER)[0]
        prompt = dialect.probe(USER, prompt=True).partition(QUESTION)[2]
        self._later_turns = [one for one in (end, shared_start(between, prompt).strip()) if one]

    def as_turns(self, text: str) -> str | None:
        """`text` with the template's start token, if it opens a turn with its first token and goes on as turns do."""
        rest = text.removeprefix(self._start)
        opens = (rest.lstrip() if rest != text else rest).startswith(self._leads)
        return self._start + rest if opens and any(one in rest for one in self._later_turns) else None
