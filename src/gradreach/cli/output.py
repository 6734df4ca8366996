"""Handing a result to the user: on the terminal or as JSON, and as a page."""

from pathlib import Path

from gradreach.cli.streams import own_stdout, reserve_stdout, send, tell
from gradreach.errors import GradreachError
from gradreach.files import require_writable
from gradreach.viewable import is_page


class Output:
    """Make it before any of the user's code runs: that may print, or change folder."""

    def __init__(self, json: bool, html: Path | None = None) -> None:
        if html:
            require_writable(html)
            if html.is_file() and not is_page(html):
                raise GradreachError(
                    f"--html would replace {str(html)!r}, which is no page. End the name in .html."
                )
        self.html = html and html.absolute()
        self.json = json
        self.stream = reserve_stdout() if json else own_stdout()

    def deliver(self, result: object) -> None:
        if self.html:
            from gradreach.report.page import save_page

            save_page(result, self.html)
        if self.json:
            from gradreach.report.documents import as_json

            text = as_json(result)
        else:
            from rich.console import Console

            from gradreach.report.terminal import laid_out

            console = Console(file=self.stream, markup=False, highlight=False)
            text = laid_out(result, console) + "\n"
        send(text, self.stream)
        if self.html:
            tell(f"wrote {self.html}")
