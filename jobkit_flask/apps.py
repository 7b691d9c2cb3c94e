"""What a kit keeps in `app.extensions`: itself, and the config that it read."""

from flask import Flask

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.settings import PREFIX

EXTENSION = "jobkit"
_CONFIG_AT_INIT = "jobkit.config"


def refuse_late_config(app: Flask) -> None:
    now = app.config.get_namespace(PREFIX, lowercase=False, trim_namespace=False)
    read = app.extensions.setdefault(_CONFIG_AT_INIT, now)
    if changed := [name for name in now | read if now.get(name) != read.get(name)]:
        raise ConfigurationError(
            f"{changed[0]} was changed after the kit had read this app's config, so it would have no effect. "
            "Set it before JobKit(app) or kit.init_app(app)."
        )
