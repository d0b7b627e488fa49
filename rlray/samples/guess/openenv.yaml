spec_version: 1
name: guess
runtime: fastapi
app: guess:app
