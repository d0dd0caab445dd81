"""A countdown that steps over zero, so that its loop never ends and holds up another stream."""

import trio

import streamrt as srt


async def main() -> None:
    """Count down from 7 in twos."""
    left, going = srt.full((), 7), srt.full((), True)
    with srt.capture() as step:
        srt.subtract(left, 2, out=left)
        srt.not_equal(left, 0, out=going)
    async with srt.Stream(name="solver") as solver, srt.Stream(name="report"):
        srt.While(going, step).launch(solver)
        doubled = srt.multiply(left, 2)
        print(await doubled.item())


trio.run(main)
