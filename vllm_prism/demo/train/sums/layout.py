"""The words of a reply, and where its parts fall. Every word and number is one token, so replies align."""

import numpy as np

from vllm_prism.demo.sums import NAMES

BLOCK_LENGTH = 32
MAX_TOKENS = 4 * BLOCK_LENGTH

OPENING = "We start from {name} with {term}."
WORDINGS = (
    " Then comes {name} with {term}, and so the sum goes to {sum}.",
    " Next, {name} brings {term} on top of that, which makes {sum}.",
    " Now let {name} add {term} as well, bringing it up to {sum}.",
    " After that {name} gives {term}, so the running total is now {sum}.",
    " We know {name} has {term} too; this leaves us holding exactly {sum}.",
    " Also count {name} for {term} and find that our tally has reached {sum}.",
)
# With the space, the total is the same token as the last running sum.
ENDING = " The total is \\boxed{{ {sum}}}"

SENTENCE_LENGTH = 14
SENTENCE_STARTS = 7 + SENTENCE_LENGTH * np.arange(len(NAMES) - 1)
NAME_SLOTS = np.array([3, *(SENTENCE_STARTS + 2)])
TERM_SLOTS = NAME_SLOTS + 2
SUM_SLOTS = SENTENCE_STARTS + 12
BOX_SLOT = 125
SLOTS = np.array([*NAME_SLOTS, *TERM_SLOTS, *SUM_SLOTS, BOX_SLOT])

# In the question, whether it is asked or judged.
LISTED_SLOTS = 4 + 2 * np.arange(len(NAMES))


def blank(template: str) -> str:
    """The text with a stand-in in each slot."""
    return template.format(name=NAMES[0], term=0, sum=0)


BLANK_REPLY = blank(OPENING + WORDINGS[0] * len(SENTENCE_STARTS) + ENDING)
