import pytest

from precast.models.config import ConfigError
from precast.models.families import define
from support.checkpoints import tiny_config
from support.conversions import settings


@pytest.mark.parametrize("family", ["mistral", "ministral3"])
def test_beside_a_vision_tower_the_inner_config_names_the_family_and_the_outer_the_head(family):
    inner = tiny_config(model_type=family, tie_word_embeddings=True)
    assert settings(define({"model_type": "mistral3", "text_config": inner})) == settings(define(inner))
    assert not define({"model_type": "mistral3", "text_config": inner, "tie_word_embeddings": False}).config.tied_head


def test_another_inner_family_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"text_config\.model_type is 'mistral4'"):
        define({"model_type": "mistral3", "text_config": tiny_config(model_type="mistral4")})
