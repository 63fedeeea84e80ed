"""The order of a job's samples and its masks, so that PyTorch can be given the same."""

WORD = 2**64 - 1


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & WORD
    return x ^ x >> 31


def child_key(key, child):
    for part in child.encode() if isinstance(child, str) else [child]:
        key = mix(mix(key) + (part + 1) * 0x9E3779B97F4A7C15 & WORD)
    return key


def sample_at(position, samples, seed=1):
    epoch, value = divmod(position, samples)
    key = child_key(child_key(seed, "order"), epoch)
    bits = max(1, ((samples - 1).bit_length() + 1) // 2)
    while True:
        for turn in range(6):
            high, low = divmod(value, 1 << bits)
            value = low << bits | (high ^ child_key(child_key(key, turn), low)) % (1 << bits)
        if value < samples:
            return value


def masked(ids, key, mask, vocabulary):
    """The inputs and the labels of a window that has a special token at each end."""
    labels, wanted = [-100] * len(ids), (15 * (len(ids) - 2) + 50) // 100
    for i in range(1, len(ids) - 1):
        pick, tenth, other = (child_key(child_key(child_key(key, "masks"), i), n) for n in range(3))
        if pick % (len(ids) - 1 - i) < wanted:
            wanted, labels[i] = wanted - 1, ids[i]
            ids[i] = {8: other % vocabulary, 9: ids[i]}.get(tenth % 10, mask)
    return ids, labels
