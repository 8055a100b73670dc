from kvcluster._index.eviction.policy import Policy


def adaptive(tree, **options):
    return Policy("adaptive", tree, **options)


def lru(tree):
    return Policy("lru", tree)
