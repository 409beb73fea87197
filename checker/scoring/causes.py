"""Names the likely cause of a finding, where its pattern shows one."""

from checker.scoring.evidence import Evidence


def likely_cause(evidence: Evidence) -> str:
    wrong = evidence.tested[evidence.share > 1]
    return "NaN or overflow" if wrong.numel() and not wrong.isfinite().any() else ""
