/* A few seconds of varied work for SQLite, in memory. */
#include "sqlite3.h"
#include <stdio.h>

static const char *const statements[] = {
    "CREATE TABLE people(id INTEGER PRIMARY KEY, name TEXT, town INTEGER, note TEXT);"
    "CREATE TABLE orders(person INTEGER REFERENCES people, price REAL, day TEXT);"
    "CREATE INDEX by_name ON people(name); CREATE INDEX by_person ON orders(person)",
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 4000)"
    "INSERT INTO people SELECT i, printf('%x', i * 2654435761 % 1000003), i % 97,"
    "json_object('rank', i % 11, 'tags', json_array(i, 'a')) FROM n",
    "INSERT INTO orders SELECT id * 7 % 4000, id * 0.37, date('2020-01-01', id || ' hours')"
    "FROM people, (VALUES (1), (2), (3))",
    "SELECT town, count(*), avg(price), group_concat(DISTINCT day) FROM people JOIN orders ON person = id "
    "GROUP BY town ORDER BY 3",
    "SELECT name, rank() OVER (PARTITION BY town ORDER BY note ->> 'rank') FROM people WHERE name LIKE '%a%'",
    "UPDATE people SET name = upper(name) || town WHERE id IN (SELECT person FROM orders WHERE price > 700)",
    "DELETE FROM orders WHERE person % 3 = 0; ANALYZE",
    "DROP TABLE orders; DROP TABLE people",
};

/* Short statements spend their time in the parser and the planner. */
static const char short_query[] =
    "SELECT p.name, (SELECT max(price) FROM orders WHERE person = p.id) FROM people p "
    "LEFT JOIN people q ON q.id = p.town WHERE p.id BETWEEN 5 AND 6 ORDER BY 1 LIMIT 2";

int main(void)
{
    sqlite3 *database;
    int failed = sqlite3_open(":memory:", &database);
    for (int round = 0; round < 25 && !failed; round++)
        for (int index = 0; index < 8 && !failed; index++) {
            failed = sqlite3_exec(database, statements[index], 0, 0, 0);
            for (int turn = 0; turn < 250 && index < 7; turn++)
                failed |= sqlite3_exec(database, short_query, 0, 0, 0);
        }
    if (failed)
        fprintf(stderr, "%s\n", sqlite3_errmsg(database));
    return failed;
}
