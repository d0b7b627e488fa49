app: games:app
