import io
import sys

import pytest

from dubito import InputError
from dubito.display import aligned, printable
from dubito.progress import Bars, Lines, Silent, progress_display


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("verbose", "stream", "expected"),
    [
        ("auto", Terminal, Bars),
        ("auto", io.StringIO, Silent),
        (True, Terminal, Bars),
        (True, io.StringIO, Lines),
        (False, Terminal, Silent),
        (0, io.StringIO, Silent),
    ],
)
def test_the_display_suits_the_stream(monkeypatch, verbose, stream, expected):
    monkeypatch.setattr(sys, "stderr", stream())
    with progress_display(verbose) as progress:
        assert isinstance(progress, expected)


def test_an_unknown_verbosity_is_refused():
    with pytest.raises(InputError, match="'loud'"), progress_display("loud"):
        pass


def test_a_log_gets_few_lines_with_the_time_left(capsys):
    lines = Lines(clock=iter(step / 25 for step in range(2000)).__next__)
    for step in [*range(1001), 1000]:
        lines.update("Training", step / 1000)
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.splitlines() == [
        "Training: started",
        "Training: 38%, 25 s left",
        "Training: 75%, 10 s left",
        "Training: done in 40 s",
    ]


def test_time_left_in_a_resumed_stage_counts_only_new_work(capsys):
    lines = Lines(clock=iter([0.0, 20.0]).__next__)
    lines.update("Training", 0.5)
    lines.update("Training", 0.75)
    assert "75%, 20 s left" in capsys.readouterr().err


def test_bars_show_text_as_it_is_and_give_the_cursor_back(monkeypatch):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)

    def interrupted_fit():
        with progress_display(True) as progress:
            progress.note("[/bold] :smile:")
            progress.update("[red]Search", 0.5)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_fit()
    shown = terminal.getvalue()
    assert all(text in shown for text in ("[/bold] :smile:", "[red]Search", "50%"))
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


def test_control_characters_are_spelled_out():
    assert printable("größe\x1b[2J") == "größe\\x1b[2J"


def test_columns_line_up():
    assert aligned([("a", "1"), ("long", "")]) == "  a     1\n  long"
