"""A comparison as text."""

from ..analysis.compare import CAUTIONS
from ..analysis.findings import Comparison, Finding
from ..base import text
from ..base.names import printable

_MOST_SHOWN = 25


def headline(comparison: Comparison) -> str:
    counts = [text.count(comparison["match_count"], "matching weight")]
    counts += [text.count(len(comparison.errors), "error")]
    counts += [f"{len(comparison.misplaced):,} misplaced"] if comparison.misplaced else []
    counts += [text.count(len(comparison.warnings), "warning")] if comparison.warnings else []
    if not comparison.ok:
        verdict = "It does not fit"
    elif any(warning.kind in CAUTIONS for warning in comparison.warnings):
        verdict = "It loads, but predictions may differ"
    else:
        verdict = "It fits"
    return f"{verdict}: {', '.join(counts)}."


def has_own_fix(finding: Finding, comparison: Comparison) -> bool:
    """False where the outlook has said it for all."""
    return not ("outlook" in finding.fix or comparison.outlook.startswith(finding.fix))


def lines(comparison: Comparison, question: str) -> list[str]:
    shown = [question, "", headline(comparison)]
    if not comparison.ok:
        shown += [f"Cause: {comparison.cause}.", *comparison.outlook.splitlines()]
    groups = {
        "Errors": comparison.errors,
        "Misplaced (they would go into another layer)": comparison.misplaced,
        "Warnings": comparison.warnings,
    }
    for title, findings in groups.items():
        shown += ["", f"{title}:"] if findings else []
        for finding in findings[:_MOST_SHOWN]:
            shown.append(f"  {finding.place}: {finding.message}")
            shown += [f"    fix: {finding.fix}"] if has_own_fix(finding, comparison) else []
        if rest := findings[_MOST_SHOWN:]:
            shown.append(f"  ... and {len(rest):,} more; the result and --json hold them all.")
    return [printable(line) for line in shown]
