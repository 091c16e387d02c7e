import io

from truestep.loop.display import Display


def test_the_speed_forgets_a_slow_start_and_is_not_fooled_by_a_short_step():
    stream = io.StringIO()
    display = Display(stream)
    for step, (seconds, examples) in enumerate([(30, 16), (1, 16), (1, 16), (0.25, 4)], start=1):
        metrics = {"step": step, "steps": 1, "seconds": seconds, "examples": examples, "tokens": 50 * examples}
        display.step(metrics, None)
    display.report(metrics, None)
    assert stream.getvalue() == "step 4  800 tokens/s\n"
