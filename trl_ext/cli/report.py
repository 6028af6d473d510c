"""`trl-ext report`"""

from argparse import Namespace
from pathlib import Path

from trl_ext.analysis import arms, measures
from trl_ext.errors import UsageError
from trl_ext.report import render_page


def run_report(options: Namespace) -> None:
    path = Path(options.output or Path(options.runs[0], "report.html")).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The report is a web page, but --output is {path}. Give it a name that ends in .html.")
    if options.by is not None:
        measures.check_measure_syntax(options.by)
    text = render_page(arms.find_arms(options.runs), options.by)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file with --output.") from None
    print(f"Wrote {path}")
