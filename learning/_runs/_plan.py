"""When a round is evaluated."""


def is_due_or_last(round_number: int, every: int, last: int) -> bool:
    return round_number % every == 0 or round_number == last
