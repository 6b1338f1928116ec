from django.db import transaction

from mqcluster.django import inbox
from shop.models import Invoice


def bill(message):
    with transaction.atomic():
        if inbox.first_time(message, group="billing"):
            Invoice.objects.create(order_id=message.body.decode())
