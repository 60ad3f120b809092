"""The kubelet's topology rules, written as plainly as possible: the reference for the model."""

import itertools


def masks(nodes):
    sizes = range(1, len(nodes) + 1)
    return [frozenset(some) for size in sizes for some in itertools.combinations(nodes, size)]


def hints(node, resource, count, free, reusable):
    units = {unit.id: unit for unit in node.resources[resource]}
    where = {key: set(unit.numa or ()) for key, unit in units.items()}
    if not any(where.values()) or (resource == "cpu" and count == 0):
        return None
    if len(free) + len(reusable) < count:
        return []
    nodes = sorted(node.numa_nodes)
    if resource == "cpu" or node.device_nodes_only:
        nodes = [one for one in nodes if any(one in own for own in where.values())]
    inherited = [key for key in reusable if units[key].numa is not None]

    def inside(keys, mask):
        return sum(bool(where[key] & mask) for key in keys)

    sizes = (len(mask) for mask in masks(nodes) if inside(units, mask) >= count)
    width = min(sizes, default=len(nodes))

    def preferred(mask):
        if resource == "cpu" and node.sockets:
            socket = dict(zip(node.numa_nodes, node.sockets, strict=True))
            per_socket = len(nodes) // len({socket[one] for one in nodes})
            if len({socket[one] for one in mask}) == (width + per_socket - 1) // per_socket:
                return True
        return len(mask) == width

    return [
        (mask, preferred(mask))
        for mask in masks(nodes)
        if inside(inherited, mask) == len(inherited) and inside([*free, *inherited], mask) >= count
    ]


def merge(node, lists):
    if node.policy == "none":
        return None, False
    everything, single = frozenset(node.numa_nodes), node.policy == "single-numa-node"
    lists = [[(None, True)] if one is None else one or [(None, False)] for one in lists]
    if single:
        lists = [[h for h in one if h[1] and (h[0] is None or len(h[0]) == 1)] for one in lists]
    narrowest = (min((len(mask) for mask, _ in one if mask), default=0) for one in lists)
    target = max(narrowest, default=0)

    def rank(candidate):
        mask, preferred = candidate
        rows = [node.numa_nodes.index(one) for one in mask]
        closest = node.prefer_closest and not single
        distance = sum(node.distances[a][b] for a in rows for b in rows) if closest else 0
        tier = 0 if preferred else 1 if len(mask) <= target else 2
        return tier, -len(mask) if tier == 1 else len(mask), distance, sum(2**one for one in mask)

    candidates = set()
    for combination in itertools.product(*lists):
        given = {mask for mask, _ in combination if mask is not None}
        if mask := everything.intersection(*given):
            candidates.add((mask, len(given) <= 1 and all(one for _, one in combination)))
    mask, preferred = min(candidates, key=rank, default=(everything, False))
    return None if single and mask == everything else mask, preferred


def picks(node, resource, count, free, reusable, mask):
    """Every set that the kubelet could take."""
    units = {unit.id: unit for unit in node.resources[resource]}
    if len(free) + len(reusable) < count or not any(unit.healthy for unit in units.values()):
        return
    if resource == "cpu":
        tiers, wanted = [], count
        own = {n: {key for key in units if units[key].numa[0] == n} for n in node.numa_nodes}
        left = {n: keys & (free | reusable) for n, keys in own.items()}
        order = sorted(left, key=lambda n: (len(left[n]), n))
        for near in (True, False):
            some = [n for n in order if (mask is None or n in mask) == near]
            whole = []
            for n in some:
                if left[n] == own[n] and len(own[n]) <= wanted:
                    whole.append(n)
                    wanted -= len(own[n])
            for n in whole + [n for n in some if n not in whole]:
                tiers += [left[n] & reusable, left[n] & free]
                wanted -= len(left[n]) * (n not in whole)
    else:
        placed = {key for key in free if units[key].numa and mask is not None}
        aligned = {key for key in placed if mask & set(units[key].numa)}
        tiers = [reusable, aligned, placed - aligned, free - placed]
    taken = set()
    for tier in tiers:
        if len(taken) + len(tier) >= count:
            yield from map(taken.union, itertools.combinations(sorted(tier), count - len(taken)))
            return
        taken |= tier


def pod_request(containers, resource):
    counts = [(one.kind, one.limits.get(resource, 0)) for one in containers]
    most = sum(count for kind, count in counts if kind != "init")
    for index, (kind, count) in enumerate(counts):
        if kind == "init":
            most = max(most, count + sum(n for other, n in counts[:index] if other == "sidecar"))
    return most


def outcomes(node, containers):
    """Every reason, or None for admission, that the kubelet's random picks can lead to."""
    strict = node.policy in ("restricted", "single-numa-node")
    start = {
        resource: ({one.id for one in units if one.healthy and not one.in_use}, set())
        for resource, units in node.resources.items()
    }

    def best(limits, state):
        return merge(node, [hints(node, key, count, *state[key]) for key, count in limits.items()])

    asked = {key: pod_request(containers, key) for one in containers for key in one.limits}
    pod_hint = best(asked, start) if node.scope == "pod" else None

    def go(rest, state):
        if not rest:
            return {None}
        container, found = rest[0], set()
        mask, preferred = pod_hint or best(container.limits, state)
        if strict and not preferred:
            return {"TopologyAffinityError"}
        options = [picks(node, key, n, *state[key], mask) for key, n in container.limits.items()]
        for chosen in itertools.product(*options):
            after = dict(state)
            for key, ids in zip(container.limits, chosen, strict=True):
                free, reusable = state[key]
                after[key] = (
                    free - ids,
                    reusable | ids if container.kind == "init" else reusable - ids,
                )
            found |= go(rest[1:], after)
        return found or {"UnexpectedAdmissionError"}

    return go(list(containers), start)
