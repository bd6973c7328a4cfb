"""One self-contained page for an estimate or a plan."""

from vramfit.report.html.pages import write_estimate_page, write_plan_page

__all__ = ["write_estimate_page", "write_plan_page"]
