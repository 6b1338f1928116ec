"""It uses SQLite, or PostgreSQL if PGDATABASE is set. Without an MQCLUSTER setting, it uses MQCLUSTER_SERVERS."""

import os

SECRET_KEY = "an example, which signs nothing"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "shop.views"
INSTALLED_APPS = ["mqcluster.django", "shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

if name := os.environ.get("PGDATABASE"):
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "CONN_MAX_AGE": 600}
else:
    # With IMMEDIATE, transactions wait for each other and do not fail.
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db", "OPTIONS": {"transaction_mode": "IMMEDIATE"}}
DATABASES = {"default": database}
