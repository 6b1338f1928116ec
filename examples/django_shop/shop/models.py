from django.db import models


class Order(models.Model):
    number = models.CharField(max_length=40, primary_key=True)


class Invoice(models.Model):
    """Nothing here stops a second invoice for an order. The inbox does."""

    order = models.ForeignKey(Order, on_delete=models.PROTECT)
