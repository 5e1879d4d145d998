from precast.compiler.kernels.layouts import *  # noqa: F403
