"""Numbers, and the machine, in words."""


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def times(ratio: float) -> str:
    return f"{_figure(ratio)}x" if ratio >= 1 else f"{ratio:.2g}x"


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{_figure(seconds / size)} {unit}"


def megabytes(n_bytes: int) -> str:
    return f"{_figure(n_bytes / 1e6)} MB"


def hardware(machine: dict) -> str:
    processor = machine["cpu"].get("brand_raw") or machine["machine"]
    threads = machine["threads"]
    return f"{processor}, {threads} thread{'s' * (threads != 1)}"


def caveat(machine: dict) -> str:
    return "A smoke test: these times mean nothing. " if "--smoke" in machine["flags"] else ""
