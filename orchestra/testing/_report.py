"""The layout of a failed check's message."""


def report(headline: str, evidence: list[str], case: list[str], remedy: str) -> AssertionError:
    found = [f"  {line}." for line in evidence]
    return AssertionError("\n".join([headline, *found, described(case), remedy]))


def described(case: list[str]) -> str:
    return "\n".join(["The smallest case found:", *(f"  {line}." for line in case)])
