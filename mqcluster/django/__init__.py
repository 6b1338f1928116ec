"""The Django app: an outbox and an inbox on Django's own connections, management commands, and a shared client.

It needs Django: install mqcluster with its `django` extra, and add "mqcluster.django" to INSTALLED_APPS.
"""

from mqcluster.django.client import get_client

__all__ = ["get_client"]
