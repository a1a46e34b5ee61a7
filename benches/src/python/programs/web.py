"""A small Flask application: a template, JSON and a query."""
import sqlite3

from flask import Flask, Response, jsonify, render_template_string, request

app = Flask(__name__)
database = sqlite3.connect(":memory:")
database.execute("create table item (name, price)")
database.executemany("insert into item values (?, ?)", [(f"item <{n}>", n % 97) for n in range(2000)])
PAGE = "<ul>{% for name, price in items %}<li>{{ name | title }}: {{ '%.2f' | format(price) }}{% endfor %}</ul>"


def items(price: int) -> list[tuple[str, int]]:
    return database.execute("select * from item where price = ?", (price,)).fetchall()


@app.route("/page/<int:price>")
def page(price: int) -> str:
    return render_template_string(PAGE, items=items(price))


@app.route("/api")
def api() -> Response:
    return jsonify([{"name": name, "price": price} for name, price in items(int(request.args["price"]))])
