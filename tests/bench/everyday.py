"""The loads that servers carry on most days, from fio, against nbdkit at its better setting."""
from comparisons import BULK_WRITES, compare
from loads import Load, fio
from report import Report, figure
from servers import PEERS, TWO_HOPS, listener, mapping
from settings import KIB, Settings


def mixed_at(rate: int, depth: int) -> Load:
    options = ("--rwmixread=70", f"--rate_iops={rate * 7 // 10},{rate * 3 // 10}",
               "--rate_process=poisson")
    return Load(fio, "randrw", 4 * KIB, depth, options, f", {rate:,} a second at random times")


# At these, every server keeps up, and what differs is the cost.
AT_FIXED_RATES = [
    Load(fio, "randread", 4 * KIB, 1, ("--rate_iops=1000",), ", 1,000 a second"),
    Load(fio, "randwrite", 4 * KIB, 1, ("--rate_iops=5000",), ", 5,000 a second"),
    mixed_at(12_000, 16),
]
AT_FULL_SPEED = [
    Load(fio, "randread", 4 * KIB, 1),
    Load(fio, "randwrite", 4 * KIB, 1),
    Load(fio, "randwrite", 8 * KIB, 1, ("--fsync=1",), ", each flushed"),
    BULK_WRITES,
]


def everyday(report: Report, settings: Settings) -> None:
    """Everyday loads"""
    rivals = {listener(): PEERS[:2], mapping(): TWO_HOPS}
    contenders = [who for ours, theirs in rivals.items() for who in (ours, *theirs)]
    rows = []
    with settings.image() as image:
        for load in AT_FIXED_RATES + AT_FULL_SPEED:
            result = compare(report, settings, image, load, contenders, baselines=TWO_HOPS)
            is_about_cost = load in AT_FIXED_RATES
            score = ({who: 1e6 / cpu for who, cpu in result.cpu_us.items()} if is_about_cost
                     else result.iops)
            unit = "requests per CPU second" if is_about_cost else "IOPS"
            if is_about_cost:
                report.panels[f"{load.title} ({unit})"] = {w.name: n for w, n in score.items()}
            row = [load.title, unit]
            for ours, theirs in rivals.items():
                best = max(theirs, key=score.__getitem__)
                row += [figure(score[ours]), f"{score[ours] / score[best]:.2f}x",
                        f"{figure(result.cpu_us[ours])} / {figure(result.cpu_us[best])}"]
            rows.append(row)
    cpu = "CPU µs per request, ours / theirs"
    report.table("Everyday loads, in short",
                 ["Load", "Unit", "Listener", "vs nbdkit", cpu, "Mapping", "vs two hops", cpu],
                 rows)
