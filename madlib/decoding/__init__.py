"""The decoding loop, what a method is, and what it is given."""
