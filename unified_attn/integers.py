"""The roundings that tiles and grids are sized with."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_from(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << (n - 1).bit_length()
