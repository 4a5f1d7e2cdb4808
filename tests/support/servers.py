"""A real PostgreSQL and a real Spark, on loopback, for tests and benchmarks."""

import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

PASSWORD = "s3cret-w0rd"


def find_postgres_binaries():
    on_path = shutil.which("initdb")
    directories = [Path(on_path).parent] if on_path else Path("/usr/lib/postgresql").glob("*/bin")
    return next((directory for directory in directories if (directory / "initdb").exists()), None)


def has_spark():
    return bool(find_spec("pyspark") and shutil.which("java"))


class Postgres:
    dialect = "postgres"

    def __init__(self, address):
        import psycopg

        self.address, self.connection = address, psycopg.connect(address, autocommit=True)

    def execute(self, statement):
        cursor = self.connection.execute(statement.encode())
        if cursor.description is None:
            return None
        return pd.DataFrame(cursor.fetchall(), columns=[c.name for c in cursor.description])

    def create_table(self, name, relation):
        """Create the table `name` from the DuckDB `relation`."""
        type_names = (
            {"DOUBLE": "FLOAT8", "FLOAT": "REAL"}.get(x, x) for x in map(str, relation.types)
        )
        names = ('"' + column.replace('"', '""') + '"' for column in relation.columns)
        columns = ", ".join(map(" ".join, zip(names, type_names, strict=True)))
        self.execute(f"drop table if exists {name}; create table {name} ({columns})")
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            relation.write_csv(file.name, header=False)
            statement = f"copy {name} from stdin (format csv)".encode()
            with self.connection.cursor().copy(statement) as copy, io.FileIO(file.name) as rows:
                while block := rows.read(2**20):
                    copy.write(block)
        self.execute(f"vacuum analyze {name}")

    def list_tables(self):
        return set(
            self.execute("select tablename from pg_tables where schemaname = 'public'").tablename
        )


class Spark:
    dialect = "spark"

    def __init__(self, session, directory):
        self.address, self._directory = session, directory

    def execute(self, statement):
        result = self.address.sql(statement)
        return pd.DataFrame(map(tuple, result.collect()), columns=result.columns)

    def create_table(self, name, relation):
        path = tempfile.mkdtemp(dir=self._directory)
        relation.write_parquet(f"{path}/rows.parquet")
        self.execute(f"drop table if exists {name}")
        self.execute(f"create table {name} using parquet location '{path}'")

    def list_tables(self):
        return set(self.execute("show tables").tableName)


@contextmanager
def start_postgres():
    binaries, directory = find_postgres_binaries(), Path(tempfile.mkdtemp())
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    (directory / "password").write_text(PASSWORD)
    if user:
        shutil.chown(directory, user)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def run_program(program, *arguments):
        command = [binaries / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

    run_program(
        "initdb", "-U", "crm", "--pwfile=password", "-A", "scram-sha-256", "-E", "utf8", "--no-sync"
    )
    settings = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
    run_program("pg_ctl", "-o", settings, "-l", "log", "-w", "start")
    try:
        yield Postgres(f"postgresql://crm:{PASSWORD}@127.0.0.1:{port}/postgres")
    finally:
        run_program("pg_ctl", "-m", "immediate", "stop")
        shutil.rmtree(directory)


@contextmanager
def start_spark(executor_megabytes=1024):
    """Start a master and two single-core executors with `executor_megabytes` of heap each."""
    import pyspark
    from pyspark.sql import SparkSession

    os.environ.update(
        SPARK_LOCAL_IP="127.0.0.1",
        SPARK_HOME=str(Path(pyspark.__file__).parent),
        SPARK_SCALA_VERSION="2.13",
        PYSPARK_PYTHON=sys.executable,
    )
    with tempfile.TemporaryDirectory() as directory:
        settings = {
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "OFF",
            "spark.driver.host": "127.0.0.1",
            "spark.executor.memory": f"{executor_megabytes}m",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.warehouse.dir": f"{directory}/warehouse",
        }
        builder = SparkSession.builder.master(f"local-cluster[2,1,{executor_megabytes}]")
        session = builder.config(map=settings).getOrCreate()
        try:
            yield Spark(session, directory)
        finally:
            session.stop()
