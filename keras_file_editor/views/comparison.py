"""A comparison as text."""

from ..analysis.findings import Comparison
from ..base import text
from ..base.names import printable

_MOST_SHOWN = 25


def lines(comparison: Comparison, question: str) -> list[str]:
    shown = [question]
    groups = {
        "Errors": comparison.errors,
        "Misplaced (Keras would load these without a word)": comparison.misplaced,
        "Warnings": comparison.warnings,
    }
    for title, findings in groups.items():
        shown += ["", f"{title}:"] if findings else []
        for finding in findings[:_MOST_SHOWN]:
            shown.append(f"  {finding.place}: {finding.message}")
            shown += [f"    fix: {finding.fix}"] if finding.fix else []
        if rest := findings[_MOST_SHOWN:]:
            shown.append(f"  ... and {len(rest):,} more; the result and --json hold them all.")
    counts = [text.count(comparison["match_count"], "matching weight")]
    counts += [text.count(len(comparison.errors), "error")]
    counts += [f"{len(comparison.misplaced):,} misplaced"] if comparison.misplaced else []
    counts += [text.count(len(comparison.warnings), "warning")] if comparison.warnings else []
    shown += ["", f"{'It fits' if comparison.ok else 'It does not fit'}: {', '.join(counts)}."]
    return [printable(line) for line in [*shown, *comparison.outlook.splitlines()]]
