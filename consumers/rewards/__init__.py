"""Rewards score finished samples."""
