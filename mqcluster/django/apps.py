"""The app's configuration."""

from django.apps import AppConfig
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from mqcluster.django.settings import read_settings


class MqclusterConfig(AppConfig):
    """Its label gives the tables the names that they have under SQLAlchemy."""

    name = "mqcluster.django"
    label = "mqcluster"
    verbose_name = "mqcluster"

    def ready(self) -> None:
        checks.register(_check_settings)


def _check_settings(**_: object) -> list[checks.CheckMessage]:
    """Report a bad setting at the start, and not at the first send."""
    try:
        read_settings()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="mqcluster.E001")]
    return []
