"""Create the outbox and the inbox."""

from django.db import migrations, models

from mqcluster.django.models import JSONTextField


class Migration(migrations.Migration):
    """With --fake-initial, it adopts the tables that SQLAlchemy has made."""

    initial = True

    operations = (
        migrations.CreateModel(
            name="OutboxMessage",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("topic", models.CharField(max_length=127)),
                ("body", models.BinaryField()),
                ("options", JSONTextField()),
            ],
            options={"db_table": "mqcluster_outbox"},
        ),
        migrations.CreateModel(
            name="InboxRecord",
            fields=[
                ("pk", models.CompositePrimaryKey("consumer_group", "topic", "message_key", serialize=False)),
                ("consumer_group", models.CharField(max_length=127)),
                ("topic", models.CharField(max_length=127)),
                ("message_key", models.CharField(max_length=64)),
                ("handled_ms", models.BigIntegerField(db_index=True)),
            ],
            options={"db_table": "mqcluster_inbox"},
        ),
    )
