"""Stops a template's loop once it has nothing left to do.

A template that may not use `break` sets a flag instead, and idles through the rest of the history. Gemma 4's
does so for every message, which takes time that grows with the square of the history.
"""

from jinja2 import nodes


def break_idle_loops(tree: nodes.Template) -> bool:
    """Changes the tree, but not what it renders. Returns whether any loop was changed.

    A turn of a loop that only tests a flag, and then does nothing, leaves the flag as it was.
    So every later turn would do nothing too.
    """
    changed = False
    for loop in tree.find_all(nodes.For):
        if choice := _test_of_a_flag(loop):
            for branch in (choice.body,) if choice.elif_ else (choice.body, choice.else_):
                if not branch:
                    branch.append(nodes.Break(lineno=choice.lineno))
                    changed = True
    return changed


def _test_of_a_flag(loop: nodes.For) -> nodes.If | None:
    """The `if found.flag` or `if not found.flag` that is the loop's whole body, if it has one."""
    match loop:
        case nodes.For(body=[nodes.If() as choice], else_=[], target=nodes.Name(name=item)):
            match choice.test.node if isinstance(choice.test, nodes.Not) else choice.test:
                case nodes.Getattr(node=nodes.Name(name=owner)) if owner not in (item, "loop"):
                    return choice
    return None
