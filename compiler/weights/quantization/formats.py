from precast.compiler.formats import *  # noqa: F403
