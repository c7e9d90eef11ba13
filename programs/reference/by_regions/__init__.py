"""Checks a kernel whose arguments exist only as shards, without ever holding a whole one.

``contents`` defines inputs so that any process can make any region of them. ``cones`` cuts a
program down to what one region of a result depends on. ``samples`` chooses such regions and
evaluates them, and ``reference`` puts this behind the interface of the ordinary check.
"""
