"""`kit migrate` brings a release's database to today's schema with all of its rows."""

# Tables whose rows a migration deliberately deletes, or moves into another table.
REMOVED_TABLES = set()


def test_schema_equals_that_of_a_new_database(migration):
    assert migration.schema.splitlines() == migration.fresh_schema.splitlines()


def test_recording_has_rows_in_every_table(migration):
    assert [table["name"] for table in migration.old_tables if not table["row_count"]] == []


def test_no_row_is_lost(migration):
    """A table is found by its OID if it was renamed, and by its name if it was recreated."""
    row_counts = {table[key]: table["row_count"] for table in migration.new_tables for key in ("oid", "name")}
    lost_row_counts = {
        table["name"]: lost_count
        for table in migration.old_tables
        if (lost_count := table["row_count"] - row_counts.get(table["oid"], row_counts.get(table["name"], 0))) > 0
        and table["name"] not in REMOVED_TABLES
    }
    assert lost_row_counts == {}
