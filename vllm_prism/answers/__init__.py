"""The answer in a text, when two answers are equal, and the vote."""
