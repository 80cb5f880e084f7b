"""How process workers start when the loader is not told: as the program has chosen, and else by a fork.

Python 3.14 made "forkserver" the default. Under it a script with no `if __name__ == "__main__":` fails, and a dataset
must be picklable, so programs that ran before would stop.
"""

import multiprocessing
import multiprocessing.context

# Any use of multiprocessing, such as a progress bar's lock, fixes the default as if the program had chosen it. To tell
# the two apart, the default gets a context object of its own, which acts as the usual one. So this module is imported
# with the package.
_UNCHOSEN: object = multiprocessing.context.ForkServerContext()
_contexts = vars(vars(multiprocessing.context)["_default_context"])
if type(_contexts.get("_default_context")) is type(_UNCHOSEN):
    _contexts["_default_context"] = _UNCHOSEN


def default_start_method() -> str:
    chosen = multiprocessing.get_start_method(allow_none=True)
    if chosen is not None and multiprocessing.get_context() is not _UNCHOSEN:
        return chosen
    usual = multiprocessing.get_all_start_methods()[0]
    return "fork" if usual == "forkserver" else usual
