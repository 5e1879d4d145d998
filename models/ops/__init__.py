"""The high-level ops that models are written in. Activations are float32 [tokens, width].

An op is a subclass of `Op`, with a function beside it that works out its attributes and the type of its result.
"""

from precast.models.ops.caches import *  # noqa: F403
from precast.models.ops.declaration import *  # noqa: F403
from precast.models.ops.encoders import *  # noqa: F403
from precast.models.ops.indexer import *  # noqa: F403
from precast.models.ops.logits import *  # noqa: F403
from precast.models.ops.matmuls import *  # noqa: F403
from precast.models.ops.ngrams import *  # noqa: F403
from precast.models.ops.rows import *  # noqa: F403
from precast.models.ops.states import *  # noqa: F403
from precast.models.ops.streams import *  # noqa: F403
