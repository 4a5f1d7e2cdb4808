from leaflift.cli.main import main

main(prog_name="leaflift")
