from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from mqcluster.django import outbox
from shop.models import Invoice, Order


@require_POST
def place(request, number):
    """It needs no broker, so it works while they are down."""
    with transaction.atomic():
        _, is_new = Order.objects.get_or_create(number=number)
        if is_new:
            outbox.add("orders", number, shard_key=number)
    return JsonResponse({"placed": number})


def invoices(request):
    return JsonResponse({"invoices": sorted(Invoice.objects.values_list("order", flat=True))})


urlpatterns = [path("orders/<slug:number>", place), path("invoices", invoices)]
