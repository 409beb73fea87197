"""What is known of a guess at something that a dump lost. Imports no framework."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Guess:
    # 0 is the likeliest. A replay runs the likeliest guess that gives the recorded shapes and dtypes.
    rank: int = 0
    # The row's guesses hold every possibility, so a recorded output that fits none of them is wrong.
    complete: bool = False
    # A wrong guess changes nearly every element, as a stride does and a diagonal does not. So a guess that explains
    # most elements is the right one. So is any guess that explains one output of several.
    telling: bool = False
