"""Finding a smallest set of nodes is a covering problem, so some inputs have no quick answer."""

MAX_STEPS = 5_000_000


class TooComplex(ValueError):
    """The question is past the model's bound of 5 million steps, which take under a second."""


class Budget:
    def __init__(self, steps: int = MAX_STEPS) -> None:
        self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooComplex(
                f"the answer needs more than {MAX_STEPS:,} steps: too many NUMA nodes have the "
                "requested devices. Ask for fewer, or describe fewer nodes"
            )
