def frames(node, path=()):
    """The metrics of each frame below a .hatchet root, by path."""
    found = {}
    for child in node["children"]:
        below = (*path, child["frame"]["name"])
        found |= {below: child["metrics"]} | frames(child, below)
    return found


def kernels(data):
    return {path: metrics for path, metrics in frames(data[0]).items() if "time (ns)" in metrics}


def counts(data):
    return {metrics["count"] for metrics in kernels(data).values()}


def measured(data):
    """The tensor metrics of a profile that has them under one path."""
    (metrics,) = (metrics for path, metrics in frames(data[0]).items() if path[-1] == "<metric>")
    return metrics
