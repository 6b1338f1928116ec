from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            "Order", [("number", models.CharField(max_length=40, primary_key=True, serialize=False))]
        ),
        migrations.CreateModel(
            "Invoice",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("order", models.ForeignKey("shop.Order", on_delete=models.PROTECT)),
            ],
        ),
    )
