"""Spreads recommendations over the catalogue, by a penalty on items that are shown often."""
