"""A comparison as text."""

from ..analysis.compare import CAUTIONS
from ..analysis.findings import Comparison, Finding
from ..base import text
from ..base.advice import for_shell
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


def settings_first(findings: list[Finding]) -> list[Finding]:
    """A changed setting is what the user can set back, and other warnings may follow from it."""
    return sorted(findings, key=lambda finding: finding.kind != "setting")


def changed_setting(comparison: Comparison) -> str:
    """The first one and what to do about it, for a file that loads. Empty if there is none."""
    changed = [finding for finding in comparison.warnings if finding.kind == "setting"]
    if not changed or not comparison.ok:
        return ""
    first = changed[0]
    owner = f"the layer {first.layer!r}" if first.layer else "the model"
    more = f" {text.count(len(changed) - 1, 'more setting')} changed too." if changed[1:] else ""
    return f"In {owner}, {first.message} {first.fix[:1].upper()}{first.fix[1:]}{more}".rstrip()


def has_own_fix(finding: Finding, comparison: Comparison) -> bool:
    """False where the outlook has said it for all."""
    return not ("outlook" in finding.fix or comparison.outlook.startswith(finding.fix))


def lines(comparison: Comparison, question: str, *, in_a_shell: bool = False) -> list[str]:
    outlook = for_shell(comparison.outlook) if in_a_shell else comparison.outlook
    shown = [question, "", headline(comparison)]
    if not comparison.ok:
        shown += [f"Cause: {comparison.cause}.", *outlook.splitlines()]
    elif setting := changed_setting(comparison):
        shown.append(setting)
    groups = {
        "Errors": comparison.errors,
        "Misplaced (they would go into another layer)": comparison.misplaced,
        "Warnings": settings_first(comparison.warnings),
    }
    for title, findings in groups.items():
        shown += ["", f"{title}:"] if findings else []
        for finding in findings[:_MOST_SHOWN]:
            shown.append(f"  {finding.place}: {finding.message}")
            shown += [f"    fix: {finding.fix}"] if has_own_fix(finding, comparison) else []
        if rest := findings[_MOST_SHOWN:]:
            shown.append(f"  ... and {len(rest):,} more; the result and --json hold them all.")
    return [printable(line) for line in shown]
