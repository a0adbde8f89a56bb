def near_misses(graph):
    return []
