"""A comparison as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..analysis.compare import CAUTIONS
from ..analysis.findings import Comparison, Finding
from ..base import text
from ..base.advice import for_shell
from ..base.names import printable

if TYPE_CHECKING:  # Importing it would slow the start of every command.
    from ..verbs.compare import Verdict

_MOST_SHOWN = 25


def headline(verdict: Verdict) -> str:
    comparison = verdict.comparison
    # Where the config does not build, no weights were compared.
    has_config_errors = any(error.kind == "config" for error in comparison.errors)
    is_unbuilt = has_config_errors and not comparison["match_count"]
    counts = [] if is_unbuilt else [text.count(comparison["match_count"], "matching weight")]
    counts += [text.count(len(comparison.errors), "error")] if comparison.errors else []
    counts += [f"{len(comparison.misplaced):,} misplaced"] if comparison.misplaced else []
    counts += [text.count(len(comparison.warnings), "warning")] if comparison.warnings else []
    if not comparison.ok:
        has_own_config = verdict.model is None
        answer = "It does not load rightly in this Keras" if has_own_config else "It does not fit"
    elif any(warning.kind in CAUTIONS for warning in comparison.warnings):
        answer = "It loads, but predictions may differ"
    else:
        answer = "It fits"
    return f"{answer}: {', '.join(counts)}." if counts else f"{answer}."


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


def _listed(findings: list[Finding], comparison: Comparison) -> list[str]:
    """A line or two for each finding. The old spellings in a config share one line."""
    respelled = [each for each in findings if each.message.startswith(comparison._respellings)]
    # A layer's setting is what Keras's own error names, so that makes the best example.
    respelled.sort(key=lambda each: "no longer takes" not in each.message)
    if len(respelled) < 2:
        respelled = []
    others = [finding for finding in findings if finding not in respelled]
    shown = []
    for finding in others[:_MOST_SHOWN]:
        shown.append(f"  {finding.place}: {finding.message}")
        if has_own_fix(finding, comparison):
            shown.append(f"    fix: {finding.fix}")
    if rest := others[_MOST_SHOWN:]:
        shown.append(f"  ... and {len(rest):,} more; the result and --json hold them all.")
    if respelled:
        count = f"{len(respelled):,} errors, each a setting in an old form"
        shown.append(f"  the config: {count}. For example: {respelled[0].message}")
    return shown


def lines(verdict: Verdict, *, in_a_shell: bool = False) -> list[str]:
    comparison = verdict.comparison
    outlook = for_shell(comparison.outlook) if in_a_shell else comparison.outlook
    shown = [verdict.question, "", headline(verdict)]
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
        if findings:
            shown += ["", f"{title}:", *_listed(findings, comparison)]
    return [printable(line) for line in shown]
