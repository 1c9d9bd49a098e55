def needs_recompute(*a):
    return False
