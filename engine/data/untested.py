"""Telling a class that test merely lacks from one that was never meant to be a class."""

from collections import Counter

_LARGE_SHARE = 0.1  # of train
_LARGER_THAN_TESTED = 1.25  # times the mean class that is tested
FEWEST_EXPECTED = 5  # test rows, had test the shares of train; fewer may be absent by chance


def large_untested_class(train: Counter[str], test: Counter[str]) -> str | None:
    """Return a class of train that test lacks and that outweighs the others, as unlabelled rows do.

    A probe then answers with that class for many test rows, whatever the features hold.
    """
    untested = [name for name in train if not test[name]]
    tested = [count for name, count in train.items() if test[name]]
    if not untested or not tested:
        return None
    name = max(untested, key=train.__getitem__)
    share = train[name] / train.total()
    is_large = share >= _LARGE_SHARE and train[name] >= _LARGER_THAN_TESTED * sum(tested) / len(tested)
    return name if is_large and share * test.total() >= FEWEST_EXPECTED else None
