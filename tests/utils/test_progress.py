from handful.utils import progress


def test_progress_is_displayed_only_for_slow_outermost_task(monkeypatch, capsys):
    with progress.track_progress("Quick", 2) as meter:
        meter.advance()
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    with (
        progress.track_progress("Outer", 2000) as outer,
        progress.track_progress("Inner", 5) as inner,
    ):
        inner.advance()
        outer.advance(1000)
    assert tuple(capsys.readouterr()) == ("", "Outer: 1,000 of 2,000\n")
